"""SimPLe."""
