"""How a model is launched, and whether it fits: the model, the engine and the machine's memory."""
