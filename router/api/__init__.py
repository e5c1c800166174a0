"""The routes that the router answers by itself, such as the model list and billing."""
