"""What each dialect makes of one call, and how to say the same in another dialect."""
