<annotation>
  <object><name>aeroplane</name><truncated>0</truncated></object>
  <object><name>cat</name><truncated>1</truncated></object>
</annotation>
