"""Models of an environment, and the policy bodies that can start from them."""
