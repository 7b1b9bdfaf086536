"""A reproduction of Deng & Lu (2025): generated weeds as training data for a detector."""
