"""What all parts use: checks, labels, ranks, parameters, samples and files."""
