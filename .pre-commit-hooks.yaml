- id: ardor-validate
  name: ardor validate
  description: Check ARD manifests against the spec.
  entry: ardor validate --strict --offline
  language: python
  files: (^|/)(ard|ai-catalog)\.json$

- id: ardor-build-check
  name: ardor build --check
  description: Fail if the built catalog has drifted from its sources.
  entry: ardor build --check
  language: python
  pass_filenames: false
  always_run: true
