"""Times two models against each other on one device."""
