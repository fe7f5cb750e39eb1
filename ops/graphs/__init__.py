"""What a caller asks for, as a graph of ops: from a request, an expression or a stored program."""
