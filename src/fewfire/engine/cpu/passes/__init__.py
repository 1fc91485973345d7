"""What runs in a forward and a backward pass, in what order. A pass takes a whole stack of layers."""
