"""Where bytes come from: files, folders, archives and downloads."""
