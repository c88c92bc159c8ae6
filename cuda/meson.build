cuda_backend = []
