"""What the peers run to serve `where`. The harness starts these, and never imports them."""
