"""Every private name of another library that opgap uses, and every patch, each with its reason."""
