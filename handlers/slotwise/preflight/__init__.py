"""What `slotwise check` knows of DJL's Java and the LMI image."""
