"""The intermediate representation: the primitives that every op lowers to, and the values that they make."""
