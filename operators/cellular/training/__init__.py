"""Ways to learn a cellular network: the rules of the thesis, and gradient descent."""
