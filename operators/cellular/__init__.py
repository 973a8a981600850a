"""Second-order cellular neural networks (SOCeNN) that find edges."""
