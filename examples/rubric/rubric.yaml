- text: The reply apologises to the customer.
  weight: 1
- text: The reply offers a refund or a replacement.
  weight: 2
