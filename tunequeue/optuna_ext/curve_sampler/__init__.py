"""`CurveSampler`: it ranks the trials by their curves, and models that rank with a Gaussian process."""
