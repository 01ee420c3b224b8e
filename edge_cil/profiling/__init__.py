"""`profile`: what each stage costs on this machine, on each backend."""
