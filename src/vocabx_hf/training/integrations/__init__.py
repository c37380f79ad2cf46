"""What other front ends need, beyond a trainer that takes callbacks. One module for each."""
