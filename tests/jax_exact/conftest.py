import os

# These are read when their library loads.
os.environ["KERAS_BACKEND"] = "jax"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
# Compiling takes most of the time here.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
