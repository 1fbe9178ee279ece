"""Memory cores, policies and the algorithms that train them."""
