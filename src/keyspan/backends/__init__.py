"""The back ends. `contract` says what each must do; each is imported when it is first used."""
