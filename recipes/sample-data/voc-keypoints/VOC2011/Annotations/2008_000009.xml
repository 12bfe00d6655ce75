<annotation>
  <object><name>aeroplane</name><truncated>0</truncated></object>
  <object><name>cat</name><truncated>0</truncated></object>
</annotation>
