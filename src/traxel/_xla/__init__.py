"""Speed tricks: all that rewrites jaxprs or sets compiler flags."""
