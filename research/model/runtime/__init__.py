"""What runs a model: binding its weights, looping over its layers, and watching them."""
