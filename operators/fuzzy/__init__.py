"""The fuzzy approximator: Takagi-Sugeno rules, the published methods and NET1."""
