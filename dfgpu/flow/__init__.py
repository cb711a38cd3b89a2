"""Decision Flow itself: priors, the two recursions, and the kernels that all methods share."""
