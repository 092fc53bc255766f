"""Public applications, rebuilt from their source or their recorded traffic. Each is a function of a site and a seed."""
