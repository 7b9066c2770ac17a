- id: fix-sum
  template: implement
  description: Fix sum, so that the tests pass
- id: add-max
  template: implement
  description: Add a max function
  depends_on: [fix-sum]
- id: faster-sum
  template: implement
  description: Make sum faster
  depends_on: [fix-sum]
  max_reworks: 0
