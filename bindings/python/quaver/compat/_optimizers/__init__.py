"""The classes of quaver.compat.bitsandbytes.optim.

They live here because transformers' Trainer imports the real bitsandbytes for any optimizer whose
module path holds that name.
"""
