package main

import (
	"os"
	"strings"
	"testing"
)

func TestPlaceholders(t *testing.T) {
	host, _ := os.Hostname()
	slurm := map[string]string{"SLURM_JOB_ID": "../7", "SLURM_PROCID": "0", "RANK": "5"}
	for _, test := range []struct {
		pattern     string
		env         map[string]string
		want, cause string
	}{
		{"runs/{job}-{host}-{rank}.arrow", slurm, "runs/.._7-" + host + "-5.arrow", ""},
		{"{job}.arrow", nil, "local.arrow", ""},
		{"{rank}.arrow", nil, "", "RANK"},
		{"{hots}.arrow", slurm, "", "{hots}"},
	} {
		got, err := expandPlaceholders(test.pattern, func(name string) string { return test.env[name] })
		if test.cause == "" && (err != nil || got != test.want) || test.cause != "" && (err == nil || !strings.Contains(err.Error(), test.cause)) {
			t.Errorf("%s: got %q, %v", test.pattern, got, err)
		}
	}
}
