"""A model beside another model, or beside a device's dump, node by node."""
