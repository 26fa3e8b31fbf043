"""What runs in the process that merges. Nothing else imports this, since it needs peft."""
