"""The virtual machine that runs kernels: its frame, memory, random numbers and control flow."""
