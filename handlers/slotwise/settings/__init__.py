"""From serving.properties and the environment to typed settings, with what is wrong on the way."""
