"""The ops: for each, its public function, its reference and the description of its kernel."""
