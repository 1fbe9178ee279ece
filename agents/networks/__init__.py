"""Views of a policy's modules that run them, in torch and on kernels. They own no weights."""
