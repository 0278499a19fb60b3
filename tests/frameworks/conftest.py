import os

# Gloo would otherwise choose the interface that this machine's name leads to.
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# The last bits of a sum depend on the number of threads, and torchrun gives each process one.
os.environ["OMP_NUM_THREADS"] = "1"
