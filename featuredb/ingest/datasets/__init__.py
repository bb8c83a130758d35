"""Published layouts, whose makers have said what each file means."""
