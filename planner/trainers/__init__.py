"""Plans for other trainers: what each can run, what its kernels cost, and its settings."""
