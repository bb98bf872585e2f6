"""A worker tests itself in service, since digests cannot see a wrong computation."""
