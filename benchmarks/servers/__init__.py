"""Starting each server on loopback, and the one client that drives them all."""
