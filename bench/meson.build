executable('convergence', 'convergence.c', dependencies: language_model_dep)
