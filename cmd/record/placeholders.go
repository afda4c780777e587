package main

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
)

var placeholder = regexp.MustCompile(`\{(\w+)\}`)

// What launchers and schedulers call the job and the rank, the most specific first.
var launcherVariables = map[string][]string{
	"job":  {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID"},
	"rank": {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "NODE_RANK"},
}

// expandPlaceholders lets one command line, run on many machines, name a file for each.
func expandPlaceholders(pattern string, getenv func(string) string) (path string, err error) {
	path = placeholder.ReplaceAllStringFunc(pattern, func(match string) string {
		value, failure := placeholderValue(match[1:len(match)-1], getenv)
		if failure != nil {
			err = fmt.Errorf("-o %s: %w", pattern, failure)
		}
		return strings.ReplaceAll(value, "/", "_")
	})
	return path, err
}

func placeholderValue(name string, getenv func(string) string) (string, error) {
	switch name {
	case "host":
		return os.Hostname()
	case "pid":
		return strconv.Itoa(os.Getpid()), nil
	}
	variables, known := launcherVariables[name]
	if !known {
		return "", fmt.Errorf("unknown placeholder {%s}: use {host}, {job}, {rank} or {pid}", name)
	}
	for _, variable := range variables {
		if value := getenv(variable); value != "" {
			return value, nil
		}
	}
	if name == "job" { // the same script should also run outside the scheduler
		return "local", nil
	}
	return "", fmt.Errorf("{rank} needs one of %s to be set: start `record` under the launcher, or use {host}", strings.Join(variables, ", "))
}
