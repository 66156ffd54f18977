"""Policy networks: a body of the user's choice, between stock inputs and stock heads."""
