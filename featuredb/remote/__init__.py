"""Push, pull and prune. A **remote** is a folder in object storage, and a **version** is a commit that it holds."""
