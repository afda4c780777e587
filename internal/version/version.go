// Package version says which release of gradtrace this is.
package version

// Version is reported by both commands and by the Python package, whose build reads it from here.
const Version = "0.1.0"
