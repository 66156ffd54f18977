"""The binaries: flags, gin, and the terminal."""
