"""The acting network in torch: encoder, trunk and distribution. Each `kernel_` file is the fast twin of one."""
