"""Six published methods, one function each. docs/methods.md says where each departs from its paper."""
