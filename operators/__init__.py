"""The models and the steps that run them in a flow."""
