"""What both clients do, written once as plans: generators that ask a driver for their I/O."""
